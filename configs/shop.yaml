# Teaches two dependent calls in a stateful shop: find a customer's order, then cancel, ship or refund it.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  system: You run an order desk.
  tasks: {generator: shop.py:tasks, count: 2500}
  world: shop.py:Shop # its methods are the tools, and its `score` is the check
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
  max_turns: 2
  rewards:
    turn:
      - {type: function, ref: shop.py:found_order, weight: 0.5, once: true}
    outcome: [env_score]

generation: {max_new_tokens: 44}

train: {steps: 30}

eval: {tasks: 200}
