"""`LengthBucketing`. `batch_plan` needs neither NeMo nor Lightning."""
