"""The Open Inference Protocol (KServe v2), with the parts of Triton's dialect that its clients need."""
