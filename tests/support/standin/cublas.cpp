// Just enough of cuBLAS for real models to make their real allocations, its workspaces included. Nothing is computed.
#define SUCCEEDS(name) \
  int name() { return 0; }

extern "C" {

int cublasCreate_v2(char** handle) { return *handle = new char, 0; }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  return *found = 1, 0;
}
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasLtMatmul)
SUCCEEDS(cublasGemmEx)
SUCCEEDS(cublasGemmStridedBatchedEx)
SUCCEEDS(cublasSgemm_v2)
SUCCEEDS(cublasSgemmEx)
SUCCEEDS(cublasSgemmStridedBatched)
SUCCEEDS(cublasSgemv_v2)

}  // extern "C"
