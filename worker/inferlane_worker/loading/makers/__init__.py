"""What a model's makers (transformers, timm, Ultralytics) publish with it: frame preparation and labels."""
