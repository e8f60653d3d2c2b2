"""The broker's side of the dialogue with producers and consumers. Requests enter here."""
