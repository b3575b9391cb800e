"""What an episode is paid for. A kind of reward is one class here and one line below."""

from toolrl.rewards.base import RewardSpec
from toolrl.settings import Registry

REWARDS = Registry(
    "reward",
    RewardSpec,  # type: ignore[type-abstract]
    {
        "call_ok": "toolrl.rewards.turns:CallOk",
        "result_has_answer": "toolrl.rewards.turns:ResultHasAnswer",
        "bad_call": "toolrl.rewards.turns:BadCall",
        "call_cost": "toolrl.rewards.turns:CallCost",
        "thinking_cost": "toolrl.rewards.turns:ThinkingCost",
        "exact_match": "toolrl.rewards.answers:ExactMatch",
        "f1": "toolrl.rewards.answers:F1",
        "number": "toolrl.rewards.answers:Number",
        "regex": "toolrl.rewards.answers:Regex",
        "json_equal": "toolrl.rewards.answers:JsonEqual",
        "no_answer": "toolrl.rewards.answers:NoAnswer",
        "math_verify": "toolrl.rewards.function:MathVerify",
        "reasoning_gym": "toolrl.rewards.function:ReasoningGym",
        "sql_match": "toolrl.rewards.queries:SqlMatch",
        "call_match": "toolrl.rewards.calls:CallMatch",
        "reply": "toolrl.rewards.replies.score:Reply",
        "env_score": "toolrl.rewards.answers:EnvScore",
        "judge": "toolrl.rewards.judge:Judge",
        "function": "toolrl.rewards.function:FunctionReward",
    },
)
