# Trains a 135M model to work GSM8K's word problems with a calculator. Most are beyond a model of this size.
# The problems were written for OpenAI (MIT licence). They download on first use.
model: HuggingFaceTB/SmolLM2-135M-Instruct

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
  examples:
    - prompt: A baker fills 14 trays with 12 rolls each and sells 95 rolls. How many rolls are left?
      calls: [{name: calculator, arguments: {expression: 14*12-95}}]
      answer: "73"
    - prompt: A ticket costs $18 and a programme costs $4. What do 6 people pay if each buys one of both?
      calls: [{name: calculator, arguments: {expression: (18+4)*6}}]
      answer: "132"
    - prompt: A class read 240 pages in March and half as many in April. How many pages did it read in all?
      calls: [{name: calculator, arguments: {expression: 240+240/2}}]
      answer: "360"
  max_turns: 3
  check: {type: exact_match, numbers: last}
  rewards:
    turn:
      - {type: result_has_answer, weight: 0.5}
    outcome:
      - {type: exact_match, numbers: last, weight: 1.0}
      - {type: no_answer, weight: 0.2}

generation: {max_new_tokens: 64}

train:
  steps: 30
  guidance: {fade_on: answered}

eval: {tasks: 300}
