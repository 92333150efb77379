"""Every command's output goes through here, so that histoflow replaces and removes only what it wrote itself."""

from histoflow.outputs.claims import claim_folder
from histoflow.outputs.output import Output, foreign_file_error

__all__ = ["Output", "claim_folder", "foreign_file_error"]
