from support.scripts import script


def test_the_evidence_page_is_current():
    evidence = script("tools/evidence.py")
    assert evidence.PAGE.read_text("utf-8") == evidence.page(), "run `python tools/evidence.py`"
