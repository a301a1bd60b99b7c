"""Rules as expression graphs: vocabulary, tracing and stages."""
