"""The rule language, for targeting and for request filters. docs/rules.md describes it. It does not import torch.

`comparisons.read_test` turns each operator into a `Test` of one of five kinds. Three places decide a kind:
`interpreter.py` here, `indexing/rule_compiler.py` for targeting, and `layers/codec/filter_rules.py` for filters.
"""
