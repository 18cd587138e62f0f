"""What a user of pytest sees when a check fails."""

from support import python

USERS_TESTS = """
import numpy as np
import rxhash

ONES, ZEROS = {"w": np.ones(4)}, {"w": np.zeros(4)}

def test_weights():
    rxhash.verify(ZEROS, against=ONES)

def test_digest():
    rxhash.verify(ZEROS, against=str(rxhash.digest(ONES)))

def test_outputs():
    rxhash.parity.assert_parity([1.0], [2.0])

def test_tokens():
    rxhash.tokens.verify([1, 2, 4], rxhash.tokens.pin([1, 2, 3], [0], 2))
"""


def test_a_failed_check_shows_the_report_and_none_of_our_frames(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    done = python("-m", "pytest", cwd=tmp_path, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert "4 failed" in done.stdout
    assert "rxhash.MismatchError: DIFFERENT: 1 zeroed" in done.stdout
    places = [line for line in done.stdout.splitlines() if ".py:" in line and "::" not in line]
    assert [(each.partition(":")[0], each.split()[-1]) for each in places] == [
        ("test_mine.py", "MismatchError")
    ] * 4
