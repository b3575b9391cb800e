"""Users' Python, run in processes that can be killed. Workers import this package, so it stays light."""
