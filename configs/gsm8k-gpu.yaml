# GSM8K with a calculator, for Qwen3-1.7B on a GPU. NOT RUN: its settings are a starting point.
# The problems were written for OpenAI (MIT licence). They download on first use.
model: {name: Qwen/Qwen3-1.7B, lora: {r: 32, alpha: 64}}

env:
  system: Use the calculator, then answer with a number.
  tasks:
    path: https://raw.githubusercontent.com/openai/grade-school-math/3101c7d5/grade_school_math/data/train.jsonl
    prompt: question
    answer_pattern: "#### (.+)"
  eval_tasks:
    path: https://raw.githubusercontent.com/openai/grade-school-math/3101c7d5/grade_school_math/data/test.jsonl
    prompt: question
    answer_pattern: "#### (.+)"
  tools: [calculator]
  max_turns: 6
  check: {type: exact_match, numbers: last}
  rewards:
    turn:
      - {type: result_has_answer, weight: 0.5}
    outcome:
      - {type: exact_match, numbers: last, weight: 1.0}
      - {type: no_answer, weight: 0.2}

generation: {max_new_tokens: 1024, max_thinking_tokens: 768, max_context: 8192}

train:
  steps: 200
  tasks_per_step: 32
  group_size: 8
  learning_rate: 2e-5
  guidance: false # this model calls tools already
