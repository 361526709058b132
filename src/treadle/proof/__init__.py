"""The verifier: bounds, races, barriers and initialisation. It shares no algebra with lowering."""
