# Trains a 350M model to work SVAMP's word problems with a calculator.
# From arkilpatel/SVAMP (MIT). The training problems are MAWPS and ASDiv-A, and ASDiv is CC BY-NC 4.0: no commercial use.
model: ibm-granite/granite-4.0-350m

env:
  system: Use the calculator, then answer with a number.
  tasks:
    path: https://raw.githubusercontent.com/arkilpatel/SVAMP/689d7cca/data/mawps-asdiv-a_svamp/train.csv
    convert: convert_svamp.py:training_task
    reference: [{name: calculator, arguments: {expression: "{expression}"}}]
  eval_tasks:
    path: https://raw.githubusercontent.com/arkilpatel/SVAMP/689d7cca/SVAMP.json
    prompt: "{Body} {Question}"
    answer: Answer
  tools: [calculator]
  max_turns: 3
  check: {type: exact_match, numbers: last}
  rewards:
    turn: [{type: result_has_answer, weight: 0.5}]

generation: {max_new_tokens: 96}

warm_start: true
train: {minutes: 60}
eval: {tasks: 1000}
