// A stand-in for hipBLASLt, which XLA calls for its own products. It has one algorithm, which does nothing.
static int handle(void **out) { *out = (void *)8; return 0; }

int hipblasLtCreate(void **out) { return handle(out); }
int hipblasLtMatmulDescCreate(void **out) { return handle(out); }
int hipblasLtMatrixLayoutCreate(void **out) { return handle(out); }
int hipblasLtMatmulPreferenceCreate(void **out) { return handle(out); }

int hipblasLtMatmulAlgoGetHeuristic(void *blas, void *product, void *a, void *b, void *c, void *d, void *preference,
                                    int most, void *algorithms, int *count) {
  *count = 1;
  return 0;
}
