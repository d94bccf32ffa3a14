from terrazzo.diagnostics import printable, warn_once


def test_control_codes_become_escapes_and_text_stays():
    assert printable("é\x1b[2J\r\x9b\u202e中\u200d\n\t") == "é\\x1b[2J\\r\\x9b\\u202e中\u200d\n\t"


def test_a_warning_is_logged_once_for_each_text(caplog):
    for name in ("first\x07", "second", "first\x07"):
        warn_once("the %s of this test", name)
    assert [(each.levelname, each.message) for each in caplog.records] == [
        ("WARNING", "the first\\x07 of this test"),
        ("WARNING", "the second of this test"),
    ]
