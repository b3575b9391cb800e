"""Finds each environment's teacher, and checks that it reads the student's tokens as the student does."""

from toolrl.chat.format import ChatFormat
from toolrl.envs.spec import TeacherModel
from toolrl.errors import InputError
from toolrl.findings import Finding
from toolrl.modeling.source import ModelSource
from toolrl.rollout.context import RolloutContext
from toolrl.runs.names import find_checkpoint


def teacher_source(context: RolloutContext, teacher: TeacherModel) -> ModelSource:
    try:
        source = ModelSource.find(
            find_checkpoint(teacher.name).model, teacher.revision, context.source.trust_remote_code
        )
    except InputError as error:
        raise InputError(f"`teacher`: {error}") from error
    if differing := source.tokenizer.get_vocab().items() ^ context.source.tokenizer.get_vocab().items():
        raise InputError(
            f"The teacher {teacher.name} has another tokenizer than the student, first in "
            f"{min(differing, key=lambda pair: pair[1])[0]!r}, so it can't score the student's tokens. "
            "Serve it, and imitate its episodes with `warm_start.teacher`."
        )
    return source


def check_teacher(context: RolloutContext, teacher: TeacherModel) -> list[Finding]:
    source = teacher_source(context, teacher)
    spec = context.recipe.model
    student = context.chat
    own = ChatFormat(source.tokenizer, source.stop_ids, "auto", spec.template_options, context.recipe.tool_prompt)
    found = []
    if own.stop_ids != student.stop_ids:
        theirs, ours = (", ".join(source.tokenizer.convert_ids_to_tokens(sorted(c.stop_ids))) for c in (own, student))
        message = f"The teacher ends a turn on {theirs}, and the student on {ours}."
        found.append(Finding("teacher", "warning", f"{message} The student may learn not to stop."))
    if own.template != student.template:
        message = "The teacher has another chat template, and is shown the student's prompts all the same."
        found.append(Finding("teacher", "warning", f"{message} It may score them badly."))
    limit = getattr(source.config.get_text_config(), "max_position_embeddings", None)
    if limit and limit < context.max_context:
        message = f"The teacher's context is {limit:,} tokens. Set `generation.max_context` to that."
        found.append(Finding("teacher", "warning", message))
    return found
