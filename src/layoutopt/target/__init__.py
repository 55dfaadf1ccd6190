"""What a runtime or compiler does with a model, as data: one TOML file for each target."""
