"""The parts of a layer. Each takes a `Scope`, and its description from `description`."""
