"""The rewrite engine: rules are traced, a planner picks among them, and a matcher runs them backwards."""
