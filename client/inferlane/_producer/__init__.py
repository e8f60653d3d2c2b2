"""The sending side: packs requests, and keeps each until it has its outcome."""
