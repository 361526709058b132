"""The proof of bounds, races, barriers and initialisation. It shares no algebra with lowering."""
