"""TRL's side: an unchanged `GRPOTrainer(tools=...)`, given the recipe's tasks, tools, template and rewards."""

import json
import re
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_template

from benchmarks.trial import summarise
from benchmarks.trl_settings import fastest
from toolrl.chat.format import ChatFormat
from toolrl.envs.environment import Environment
from toolrl.episode import Episode, Message, Task, ToolCall, Turn
from toolrl.recipe.load import load_recipe
from toolrl.rollout.context import open_context
from toolrl.rollout.task_sampler import TaskSampler

_EPISODE_TOKENS = 1024


def _as_function(env: Environment, name: str) -> Callable[..., str]:
    executor = env.executors[name]

    def tool(**arguments: Any) -> str:
        """Its schema is fixed in the template.

        Args:
            arguments: The call's.
        """
        call = ToolCall(name, arguments)
        env.event_loop.wait_for(executor.execute(call, env.tasks[0]))
        return call.result if call.result is not None else f"Error: {call.error}"

    tool.__name__ = name
    return tool


def _parser(chat: ChatFormat) -> dict[str, Any]:
    """Qwen's, between this model's own marks of a turn. Otherwise TRL would see none of granite's calls."""
    asked = [{"role": "user", "content": "?"}]
    start = chat.render(asked, []).removeprefix(chat.render(asked, [], prompt=False))
    content = qwen3_template["fields"]["content"] | {
        "close_pattern": re.escape(chat.decode([chat.end_of_turn])) + r"\s*"
    }
    return qwen3_template | {"start_anchor": start, "fields": qwen3_template["fields"] | {"content": content}}


def _scored(env: Environment, task: Task, completion: list[Message]) -> Episode:
    episode = Episode(task)
    for message in completion:
        if message["role"] == "assistant":
            calls = [ToolCall(each["function"].get("name"), {}) for each in message.get("tool_calls") or ()]
            episode.turns.append(Turn("", calls=calls))
            episode.answer = None if calls else (message.get("content") or "").strip()
        elif waiting := [call for call in episode.turns[-1].calls if call.result is None]:
            waiting[0].result = str(message["content"])
    env.event_loop.wait_for(env.rubric.score(episode))
    return episode


class _Timer(TrainerCallback):
    def __init__(self) -> None:
        self.lines: list[dict[str, float]] = []
        self._marks: dict[str, float] = {}

    def mark(self, name: str) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self._marks[name] = time.perf_counter()

    def on_step_begin(self, *arguments: Any, **keywords: Any) -> None:
        self.lines.append({})
        self.mark("begin")

    def on_pre_optimizer_step(self, *arguments: Any, **keywords: Any) -> None:
        self.mark("backward")

    def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
        self.mark("end")
        begin, generated, backward, end = (self._marks[name] for name in ("begin", "generated", "backward", "end"))
        spans = {"generate": generated - begin, "backward": backward - generated, "optimizer": end - backward}
        self.lines[-1] |= {f"seconds/{name}": span for name, span in (spans | {"step": end - begin}).items()}

    def on_log(self, *arguments: Any, logs: dict[str, float], **keywords: Any) -> None:
        if "completions/mean_length" in logs:
            tokens = logs["completions/mean_length"] * self.lines[-1].pop("episodes")
            self.lines[-1] |= {"tokens_sampled": tokens, "tokens_trained": tokens}


def time_steps(
    recipe: str, overrides: list[str], warm_up: int, steps: int, precision: str, micro_batch: int, vllm: bool
) -> dict[str, Any]:
    """`precision` is `float32`, `autocast` (float32 weights, bfloat16 products) or `bfloat16` (the weights too)."""
    loaded, timer = load_recipe(recipe, overrides), _Timer()
    train = loaded.train
    with open_context(loaded) as context, tempfile.TemporaryDirectory() as folder:
        (env,) = context.envs
        schedule = TaskSampler(context.envs, train.seed)
        tasks = [schedule.take()[1] for _ in range((warm_up + steps) * train.tasks_per_step)]
        tokenizer, tools = context.chat.tokenizer, [_as_function(env, name) for name in env.executors]
        expected = context.prompt_ids(env, tasks[0])
        # TRL would write its own schema from the docstring, and the two sides' prompts would differ.
        fixed = f"{{%- set tools = {json.dumps(env.schemas(tasks[0]))} if tools else none -%}}"
        tokenizer.chat_template, tokenizer.response_template = fixed + context.chat.template, _parser(context.chat)
        tokenizer.padding_side = "left"
        found = tokenizer.apply_chat_template(env.opening(tasks[0]), tools=tools, add_generation_prompt=True)
        if found["input_ids"] != expected:
            raise AssertionError("TRL's prompt differs from toolrl's")

        def reward(completions: list[list[Message]], task: list[int], **others: Any) -> list[float]:
            timer.mark("generated")
            episodes = [_scored(env, env.tasks[n], each) for n, each in zip(task, completions, strict=True)]
            totals = defaultdict(set)
            for episode in episodes:
                totals[episode.task.index].add(episode.total_reward)
            timer.lines[-1] |= {
                "episodes": len(episodes),
                "accuracy": statistics.fmean(bool(episode.correct) for episode in episodes),
                "call_rate": statistics.fmean(bool(episode.tool_calls) for episode in episodes),
                "turns": statistics.fmean(len(episode.turns) for episode in episodes),
                "flat_share": statistics.fmean(len(values) == 1 for values in totals.values()),
            }
            return [episode.total_reward for episode in episodes]

        config = GRPOConfig(
            output_dir=folder,
            max_steps=warm_up + steps,
            learning_rate=loaded.learning_rate,
            lr_scheduler_type="constant",
            num_generations=train.group_size,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=train.tasks_per_step * train.group_size // micro_batch,
            max_completion_length=_EPISODE_TOKENS,  # TRL counts tool results in it, so each turn gets its own cap
            generation_kwargs={"max_tokens" if vllm else "max_new_tokens": loaded.generation.max_new_tokens},
            max_tool_calling_iterations=env.spec.max_turns - 1,
            temperature=loaded.generation.temperature,
            shuffle_dataset=False,
            bf16=precision == "autocast",
            use_vllm=vllm,
            vllm_mode="colocate",
            vllm_max_model_length=min(context.max_context, 2048),
            logging_steps=1,
            **fastest(GRPOConfig),
        )
        dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(context.source.base, dtype=dtype),
            reward_funcs=reward,
            args=config,
            train_dataset=Dataset.from_list([{"prompt": env.opening(task), "task": task.index} for task in tasks]),
            processing_class=tokenizer,
            tools=tools,
            callbacks=[timer],
        ).train()
    settings = f"{precision}, micro-batch {micro_batch}, {'colocated vLLM' if vllm else 'transformers generate'}"
    return summarise(timer.lines[warm_up:]) | {"settings": settings}
