"""What a teacher's samples have to share for a label."""

import pytest

from toolrl.episode import ToolCall
from toolrl.synthesis.agreement import agreed_calls

REQUEST = "paint the shed Dark Red, then the gate"


def paint(**arguments):
    return ToolCall("paint", arguments)


@pytest.mark.parametrize(
    ("samples", "agreed"),
    [
        ([[], [], []], []),
        ([[paint(what="shed", coats=2)], [paint(what="shed")], [paint(what="shed")]], [paint(what="shed")]),
        ([[paint()], [paint(coats=2)], [paint(coats=2.0)]], [paint(coats=2)]),
        ([[paint(colour=each)] for each in ("dark red", "Dark Red", "DARK RED")], [paint(colour="Dark Red")]),
        (
            [[paint(what="shed"), paint(what="gate")], *[[paint(what="gate"), paint(what="shed")]] * 2],
            [paint(what="shed"), paint(what="gate")],
        ),
        ([[paint(colour=each)] for each in ("r1", "R1", "R1")], None),
        ([[paint(what=each)] for each in ("shed", "shed", "gate")], None),
        ([[paint(coats=1)], [paint(coats=True)], [paint()]], None),
        ([[paint()], [paint()], [ToolCall("wash", {})]], None),
        ([[paint()], [paint()], []], None),
        ([[paint()], [paint()], [paint(), paint()]], None),
    ],
)
def test_samples_must_share_their_tools_and_contradict_no_value(samples, agreed):
    assert agreed_calls(REQUEST, samples) == agreed
