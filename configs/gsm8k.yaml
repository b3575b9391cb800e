# Trains a 350M model to work GSM8K's word problems with a calculator, one step a call.
# The problems were written for OpenAI (MIT licence). They download on first use.
model: ibm-granite/granite-4.0-350m

env:
  system: Use the calculator, then answer with a number.
  tasks:
    path: https://raw.githubusercontent.com/openai/grade-school-math/3101c7d5/grade_school_math/data/train.jsonl
    prompt: question
    answer_pattern: "#### (.+)"
    convert: convert_gsm8k.py:with_reference
    reference: reference
  eval_tasks:
    path: https://raw.githubusercontent.com/openai/grade-school-math/3101c7d5/grade_school_math/data/test.jsonl
    prompt: question
    answer_pattern: "#### (.+)"
  tools: [calculator]
  max_turns: 10
  check: {type: exact_match, numbers: last}
  rewards:
    turn:
      - {type: result_has_answer, weight: 0.5}
    outcome:
      - {type: exact_match, numbers: last, weight: 1.0}
      - {type: no_answer, weight: 0.2}

generation: {max_new_tokens: 192}

warm_start: true
train: {minutes: 120}
eval: {tasks: 500}
