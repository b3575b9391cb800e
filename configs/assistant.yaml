# Teaches a 135M model to find a salon and book it, in conversation: by imitating logs, and then by RL against a user.
# The dialogues are from Google's Schema-Guided Dialogue, in crowd workers' wording (CC BY-SA 4.0).
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  system: Today is Friday, 2019-03-01.
  tasks:
    generator: convert_sgd.py:goals
    options: {folder: &folder "https://raw.githubusercontent.com/google-research-datasets/dstc8-schema-guided-dialogue/e852981a", split: train}
    count: 3560
  eval_tasks:
    generator: convert_sgd.py:goals
    options: {folder: *folder, split: test}
    count: 87
  tools:
    - {type: function, ref: assistant.py:FindProvider, side_effects: false}
    - {type: function, ref: assistant.py:BookAppointment, side_effects: false}
  tool_prompt: compact
  user: {ref: assistant.py:Customer}
  max_turns: 16
  check: assistant.py:goal_reached
  rewards:
    turn: [{type: function, ref: assistant.py:progress, weight: 0.25}]
    outcome:
      - assistant.py:goal_reached
      - {type: reply, weight: 0.2}
  examples: # model-written
    - prompt: I need a haircut. Can you find me a salon?
      columns:
        wants: {city: [Davis, Davis], date: [the 5th, "2019-03-05"], time: [4 pm, "16:00"]}
        search: {city: Davis}
        salons: [{stylist_name: Fern Hair, phone_number: 530-555-0142, street_address: 12 Elm Street, average_rating: "4.50", is_unisex: "True"}]
        books: true
        wants_another: false
        questions: []
        change: {}
        wordings: {city: In <city>., BookAppointment SELECT: Good. Book me in., date time: On <date> at <time>., AFFIRM: "Yes."}
      dialogue:
        - assistant: Which city should I search in?
        - user: In Davis.
        - call: {name: FindProvider, arguments: {city: Davis}}
        - assistant: Fern Hair is a nice salon in Davis.
        - user: Good. Book me in.
        - assistant: What date and time would you like?
        - user: On the 5th at 4 pm.
        - assistant: That is Fern Hair on March 5th at 4 pm. Is that right?
        - user: "Yes."
        - call: {name: BookAppointment, arguments: {stylist_name: Fern Hair, appointment_time: "16:00", appointment_date: "2019-03-05"}}
        - assistant: Your appointment is booked.

generation: {max_new_tokens: 80, temperature: 0.7} # hotter, a stray word spoils most conversations

warm_start:
  logs:
    generator: convert_sgd.py:logs
    options: {folder: *folder, split: train, brief: true}
    conversations: messages
  epochs: 2
train:
  minutes: 55
  tasks_per_step: 6
  group_size: 2 # conversations are long, and more goals teach more than more tries at one
  guidance: {max_share: 0.8} # a retry repeats most of its conversation, and so is cheap
  advantage: assistant.py:credit
