"""The one episode loop that `train`, `eval`, `rollout` and `chat` share."""
