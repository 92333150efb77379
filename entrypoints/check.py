from histoflow.cli import run_entry_point

run_entry_point("check")
