"""Why a run did not end with its last model, or gained nothing, going by what happened in it."""

from toolrl.algorithms.step_size import MAX_KL
from toolrl.findings import Finding
from toolrl.recipe.schema import Recipe
from toolrl.runs.best import Choice, Line, best_validation, score
from toolrl.runs.folder import RunFolder

# Causes before their symptoms.
_ADVICE = {
    "skill_lost": "It lost a skill that it had. See the warning above.",
    "reward_ignores_check": "The reward hardly tells right episodes from wrong ones. Pay for what `env.check` takes.",
    "reward_without_accuracy": "The reward rose without the accuracy. See what the episodes are paid for.",
    "calls_collapse": "Its calls collapsed. Look for a cost that a call risks, or lower `train.learning_rate`.",
    "cut_offs_rise": "Its replies grew until they were cut off. Look for a reward or a teacher that favours length.",
    "calls_run_away": "Its calls multiplied. Pay a turn reward `once`, or add `call_cost`.",
    "entropy_collapse": "It stopped trying anything new. Lower `train.learning_rate`.",
    "no_success": "No task was solved, even with help. See the warning above, or `no_success` in findings.jsonl.",
    "flat_groups": "Its episodes all scored alike, which teaches nothing. See the warning above.",
    "accuracy_collapse": "Its accuracy collapsed. Lower the learning rate, and see what the episodes are paid for.",
}


def advice(run: RunFolder, recipe: Recipe) -> str:
    """What to change before the next run."""
    steps = run.metrics("train")
    largest = max((line.get("update_kl") or 0.0 for line in steps), default=0.0)
    if recipe.train.learning_rate != "auto" and largest > MAX_KL:
        return (
            f"The learning rate is too high: an update moved the policy by a KL of {largest:.2g} a token. "
            "Start again with `train.learning_rate: auto`."
        )
    raised = {finding["code"] for finding in run.findings() if finding["step"] and finding["level"] != "info"}
    if cause := next((code for code in _ADVICE if code in raised), None):
        return _ADVICE[cause]
    validations = run.validations()
    if len(validations) > 1 and not validations[1]["step"] and score(validations[1]) < score(validations[0]):
        return "The warm start made it worse. Check what that imitates, or lower `warm_start.learning_rate`."
    if validations and best_validation(validations) is not validations[-1]:
        return "Training made it worse, so more steps won't help. See what its episodes are paid for."
    more = "minutes" if recipe.train.minutes else "steps"
    return f"Train for more {more}, or look at where its episodes go wrong."


def verdict(run: RunFolder, recipe: Recipe, validations: list[Line]) -> Finding | None:
    """For a run whose last model is not its best."""
    best = best_validation(validations)
    if best is None or best is validations[-1]:
        return None
    kept = Choice.of(best)
    message = (
        f"After {Choice.of(validations[-1])}, the run stands for {kept}, which scores {score(best):.1%} on validation. "
        f"Its last model scores {score(validations[-1]):.1%}."
    )
    if kept.is_untrained:
        return Finding("untrained_is_best", "warning", f"{message} {advice(run, recipe)}")
    return Finding("earlier_is_best", "info", message)
