"""From a jaxpr to the flat graph of ops that the planner takes."""
