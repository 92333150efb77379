import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from histoflow.errors import HistoflowError
from histoflow.outputs import Output, claim_folder

NAMES = ["a.csv", "b.csv", "maps/c.png"]


def write(folder, files, owner="train", **options):
    with Output(folder, owner, NAMES, **options).replacing() as staging:
        for name, text in files.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(text)


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_text() for file in folder.rglob("[!.]*") if file.is_file()}


@given(st.lists(st.tuples(st.booleans(), st.sets(st.sampled_from([*NAMES, "other.txt"]))), max_size=6))
def test_users_files_always_stay_and_earlier_results_never_do(tmp_path_factory, steps):
    folder, users, results = tmp_path_factory.mktemp("out"), {}, {}
    for number, (by_user, names) in enumerate(steps):
        files = dict.fromkeys(names, f"step {number}")
        if by_user:
            for name, text in files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_text(text)
            users |= files
        elif users.keys() & {*NAMES, *names}:
            with pytest.raises(HistoflowError, match="would be overwritten"):
                write(folder, files)
        else:
            write(folder, results := files)
        assert contents(folder) == results | users


def test_a_run_that_fails_leaves_the_earlier_one_whole(tmp_path):
    write(tmp_path, {"a.csv": "1", "b.csv": "1"})
    with pytest.raises(KeyboardInterrupt), Output(tmp_path, "train", NAMES).replacing() as staging:
        (staging / "a.csv").write_text("2")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"a.csv": "1", "b.csv": "1"}


def test_two_kinds_of_result_share_a_folder_but_no_file(tmp_path, refusal):
    write(tmp_path, {"a.csv": "1"})
    with Output(tmp_path, "survival", ["d.csv"]).replacing() as staging:
        (staging / "d.csv").write_text("2")
    write(tmp_path, {"b.csv": "3"})
    assert contents(tmp_path) == {"b.csv": "3", "d.csv": "2"}
    assert "results of `train`" in refusal(Output.of_file, tmp_path / "b.csv")


def test_an_input_is_neither_replaced_nor_cleared(tmp_path, refusal):
    write(tmp_path, {"a.csv": "1", "b.csv": "1"})
    assert "an input" in refusal(write, tmp_path, {}, inputs=[tmp_path / "a.csv"])
    Output(tmp_path, "train", ["b.csv"], [tmp_path / "a.csv"]).clear()
    assert contents(tmp_path) == {"a.csv": "1"}


def test_a_moved_folder_keeps_its_record_and_a_cut_line_does_no_harm(tmp_path):
    write(tmp_path / "first", {"a.csv": "1"})
    moved = (tmp_path / "first").rename(tmp_path / "second")
    with next(moved.glob(".histoflow-files-*.jsonl")).open("a") as record:
        record.write('\n["b.cs')
    write(moved, {"b.csv": "2"})
    assert contents(moved) == {"b.csv": "2"}


def test_a_colleagues_results_are_recognised_and_their_record_is_left_alone(tmp_path):
    write(tmp_path, {"a.csv": "1"})
    theirs = next(tmp_path.glob(".histoflow-files-*.jsonl")).rename(tmp_path / ".histoflow-files-99999.jsonl")
    before = theirs.read_bytes()
    write(tmp_path, {"b.csv": "2"})
    assert (contents(tmp_path), theirs.read_bytes()) == ({"b.csv": "2"}, before)


def test_results_of_the_first_release_are_recognised_until_they_are_edited(tmp_path, refusal):
    listing = tmp_path / ".histoflow-files.json"
    for name in ("a.csv", "mine.csv"):
        (tmp_path / name).write_text("old")
    listing.write_text(json.dumps(["a.csv"]))
    os.utime(listing, (0, 0))
    assert "a.csv was not written" in refusal(write, tmp_path, {}, main_names=[listing.name])
    listing.touch()
    write(tmp_path, {"b.csv": "new"}, main_names=[listing.name])
    assert (contents(tmp_path), listing.exists()) == ({"b.csv": "new", "mine.csv": "old"}, False)
    (tmp_path / "p.csv").write_text(f"patient_id,model_id\np1,m-{'0' * 32}\n")
    Output.of_file(tmp_path / "p.csv").clear()
    assert not (tmp_path / "p.csv").exists()


def test_only_equal_settings_share_a_folder_at_once(tmp_path):
    with claim_folder(tmp_path, "extract", "resnet"), claim_folder(tmp_path, "extract", "resnet"):
        with pytest.raises(HistoflowError, match="other settings"), claim_folder(tmp_path, "extract", "uni"):
            pass
        with claim_folder(tmp_path, "explain"), pytest.raises(HistoflowError), claim_folder(tmp_path, "explain"):
            pass
    with claim_folder(tmp_path, "extract", "uni"):
        assert len(list(tmp_path.glob(".histoflow-*-*-*.lock"))) == 1
