"""Reading users' text, records, YAML and models, and writing files atomically."""
