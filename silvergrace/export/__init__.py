"""The compiled export: the pipeline through torch.export and AOTInductor, in one package with its codec."""
