"""The files of KernelBench and of FlashInfer Trace, read as their own harnesses read them."""
