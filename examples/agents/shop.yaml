# The shop task, through an agent that knows nothing of toolrl. For another one:
#   --set env.agent.ref=with_langgraph.py:run
#   --set 'env.agent={command: [node, with_openai.mjs, "{prompt}", "{customer}", "{order}", "{action}"]}'
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  tasks: {generator: ../../configs/shop.py:tasks, count: 2500}
  agent: {ref: with_openai_agents.py:run, side_effects: false} # the `score` that it returns is the check
  examples:
    - prompt: We need to cancel what nibo7 ordered.
      columns: {customer: nibo7, order: 4821, action: cancel}
      calls:
        - {name: find_order, arguments: {customer: nibo7}}
        - {name: change_order, arguments: {number: 4821, action: cancel}}
    - prompt: Look up petu305 and ship the order.
      columns: {customer: petu305, order: 1937, action: ship}
      calls:
        - {name: find_order, arguments: {customer: petu305}}
        - {name: change_order, arguments: {number: 1937, action: ship}}
    - prompt: zafe2 asks us to refund an order.
      columns: {customer: zafe2, order: 7260, action: refund}
      calls:
        - {name: find_order, arguments: {customer: zafe2}}
        - {name: change_order, arguments: {number: 7260, action: refund}}
  max_turns: 3
  rewards:
    turn:
      - {type: function, ref: ../../configs/shop.py:found_order, weight: 0.5, once: true}
    outcome: [env_score]

generation: {max_new_tokens: 44}

train: {steps: 30}

eval: {tasks: 200}
