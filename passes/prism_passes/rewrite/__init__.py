"""The rewrite engine: rules are traced, a planner picks among them, and the route is written into the graph."""
