// Just enough of NCCL for PyTorch's real backend to run as one rank of a group. No data moves: a collective only keeps
// its stream busy.
#include <atomic>
#include <cstring>

extern "C" {

void standin_launch_on(void* stream, int microseconds);

static std::atomic<int> collective_microseconds{0};
void standin_set_collective_time(int microseconds) { collective_microseconds = microseconds; }
static int run_on(void* stream) { return standin_launch_on(stream, collective_microseconds), 0; }

int ncclAllReduce(void*, void*, size_t, int, int, void*, void* stream) { return run_on(stream); }
int ncclReduceScatter(void*, void*, size_t, int, int, void*, void* stream) { return run_on(stream); }
int ncclAllGather(void*, void*, size_t, int, void*, void* stream) { return run_on(stream); }
int ncclBroadcast(void*, void*, size_t, int, int, void*, void* stream) { return run_on(stream); }
int ncclBcast(void*, size_t, int, int, void*, void* stream) { return run_on(stream); }

int ncclGetUniqueId(char* id) { return memset(id, 1, 128), 0; }
int ncclCommInitRankConfig(char** communicator) { return *communicator = new char, 0; }
static std::atomic<int> async_error{0};
void standin_set_nccl_error(int error) { async_error = error; }
int ncclCommGetAsyncError(void*, int* error) {
  *error = async_error;
  return 0;
}
int ncclCommUserRank(void*, int* rank) { return *rank = 0; }
int ncclCommCount(void*, int* ranks) { return *ranks = 2, 0; }
int ncclCommRegister() { return 0; }
int ncclCommDeregister() { return 0; }
int ncclGroupStart() { return 0; }
int ncclGroupEnd() { return 0; }
int ncclCommFinalize() { return 0; }
int ncclCommDestroy() { return 0; }
int ncclCommAbort() { return 0; }

}  // extern "C"
