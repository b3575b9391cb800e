"""Many plain ways to ask for one sum, so that a model learns the operation and not a few sentences."""

import random

# Each phrase stands in any of these.
_FRAMES = (
    *("What is {}?", "What's {}?", "Calculate {}.", "Find {}.", "Evaluate {}.", "Compute {}.", "Determine {}."),
    *("I need {}.", "Can you get me {}?", "Please figure out {}.", "What does {} come to?", "Quick question: {}?"),
)
_PHRASES = {
    "+": (
        *("{a} plus {b}", "{a} + {b}", "the sum of {a} and {b}", "{a} added to {b}", "{b} more than {a}"),
        *("{a} increased by {b}", "{a} and {b} combined", "{a} and {b} in total", "{a} and {b} put together"),
    ),
    "-": (
        *("{a} minus {b}", "{a} - {b}", "the difference between {a} and {b}", "{a} take away {b}", "{b} less than {a}"),
        *("{a} decreased by {b}", "{a} reduced by {b}", "{b} subtracted from {a}", "{a} with {b} removed"),
    ),
    "*": (
        *("{a} times {b}", "{a} * {b}", "the product of {a} and {b}", "{a} multiplied with {b}", "{a} × {b}"),
        *("{a} lots of {b}", "{a} groups of {b}", "{a} times as much as {b}"),
    ),
    "/": (
        *("{a} divided by {b}", "{a} / {b}", "{a} ÷ {b}", "the ratio of {a} to {b}", "{a} split into {b} equal parts"),
        *("the quotient when {a} is divided by {b}", "{a} shared equally among {b}", "the fraction {a} over {b}"),
    ),
}
_COMMANDS = {
    "+": ("Add {a} and {b}.", "Add {b} to {a}.", "Increase {a} by {b}.", "Sum {a} and {b}.", "Raise {a} by {b}."),
    "-": ("Subtract {b} from {a}.", "Take {b} away from {a}.", "Decrease {a} by {b}.", "Lower {a} by {b}."),
    "*": ("Multiply {a} by {b}.", "Multiply {a} and {b}.", "Take {a} and multiply it by {b}.", "Scale {a} by {b}."),
    "/": ("Divide {a} by {b}.", "How many times does {b} go into {a}?", "Take {a} and divide it by {b}."),
}
_STORIES = {
    "+": (
        "{Who} has {a} {things} and gets {b} more. How many {things} are there now?",
        "{Who} sold {a} {things} on Monday and {b} on Tuesday. How many were sold in all?",
        "{Who} had {a} {things}, and then bought another {b}. What is the new total?",
        "There are {a} {things} in one {box} and {b} in another. How many are there altogether?",
    ),
    "-": (
        "{Who} had {a} {things} and gave away {b}. How many are left?",
        "{Who} has {a} {things} and loses {b}. How many remain?",
        "Of {a} {things}, {b} are sold. How many are still there?",
        "{Who} starts with {a} {things} and uses {b} of them. What is left?",
    ),
    "*": (
        "{Who} has {a} {box}s with {b} {things} each. How many {things} is that?",
        "Each {box} holds {a} {things}. How many {things} are in {b} {box}s?",
        "{Who} makes {a} {things} a day for {b} days. How many are made?",
        "{Who} buys {a} {things} at {b} dollars each. What do they cost?",
    ),
    "/": (
        "{Who} shares {a} {things} equally among {b} people. How many does each get?",
        "{a} {things} are packed evenly into {b} {box}s. How many go in each?",
        "{Who} makes {a} {things} in {b} days. How many is that per day?",
    ),
}
_WHO = ("A shop", "A farmer", "A school", "A factory", "My neighbour", "A club", "The company", "A baker", "Our team")
_THINGS = ("apples", "pens", "coins", "tickets", "bottles", "cards", "bricks", "stamps", "shirts", "toys", "chairs")
_BOXES = ("crate", "bag", "basket", "truck", "room", "row", "bin")


def varied_wording(operator: str, rng: random.Random) -> str:
    """A template with `{a}` and `{b}`."""
    kind = rng.random()
    if kind < 0.5:
        return rng.choice(_FRAMES).format(rng.choice(_PHRASES[operator]))
    if kind < 0.7:
        return rng.choice(_COMMANDS[operator])
    names = {"Who": rng.choice(_WHO), "things": rng.choice(_THINGS), "box": rng.choice(_BOXES)}
    return rng.choice(_STORIES[operator]).format(a="{a}", b="{b}", **names)
