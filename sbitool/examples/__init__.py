"""The bundled models: the demo's outbreak, and the starter that ``sbitool init`` writes."""
