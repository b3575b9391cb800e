# Long episodes: TextWorld quests of six dependent commands, with a reward for each subgoal.
# It needs the `textworld` extra. The first run takes three to ten minutes to generate the games.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  system: Play the game, one command at a time.
  tasks: {generator: quests.py:tasks, count: 200, reference: walkthrough}
  eval_tasks: {generator: quests.py:tasks, count: 100, seed: 1}
  world: quests.py:Quest
  tool_prompt: compact
  max_turns: 6
  rewards:
    turn:
      - {type: function, ref: quests.py:subgoal, weight: 0.2}
    outcome: [env_score]

generation: {max_new_tokens: 48}

# Only 64 tasks have a walkthrough, which leaves the rest to RL.
warm_start: {epochs: 1, batch_size: 4}
train: {steps: 60, tasks_per_step: 8, group_size: 6}
eval: {tasks: 100}
