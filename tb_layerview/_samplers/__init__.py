"""Recording a sampler: its draws, and their diagnostics as the chains grow."""
