"""A stored model's card, with the evaluations that it has had since."""

from histoflow.reports.model_card import scores_section
from histoflow.tracking.models import CARD_FILE, locate_model
from histoflow.tracking.seen import read_held_out
from histoflow.tracking.store import Store


def current_card(store: Store, uri: str) -> str:
    with locate_model(uri) as located:
        card = (located.folder.parent.parent / CARD_FILE).read_text(encoding="utf-8")
    later = [record for record in read_held_out(store, located.model_id) if record.kind == "evaluation"]
    return card + "".join(map(scores_section, later))
