"""What every layer needs: text, dtypes, globs, plain values, parsing and atomic writes. It knows no tensors."""
