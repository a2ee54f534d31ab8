# TorchServe gathers up to this many requests, and waits up to this many milliseconds for them.
batchSize: 64
maxBatchDelay: 2
# Seconds. The first start on a machine compiles the kernels.
startupTimeout: 900
