// A step of one row inside the megakernel. Every block goes through the same list of commands, each a stage's function
// and arguments, and fetches the next command while it works on one. See `Schedule` for why the barriers are enough.
//
// Sixteen warps run every instruction here, and a barrier empties L1, so that a spilled register costs a trip to L2.
// What outlives a stage is therefore kept in shared memory.

// One thread writes this, between the block's barrier at a stage's turn and the one at its end. The others read it
// before the turn.
struct alignas(16) Progress {
  Command commands[2];
  const Command* table;
  u64* stamps;  // null unless this block records times
  u32 first, end;
  u32 coming;  // the index of the command whose turn is next
  bool waits, broken;
};

__shared__ Progress progress;

INLINE bool keeps_progress() { return thread() == 32; }

struct Resident {
  static constexpr bool RESIDENT = true, EARLY = true;
  bool& waited;

  // Whether no stage of this step has run before this one. Ask before the turn.
  INLINE bool is_first() const { return progress.coming == progress.first; }

  // After a fault this no longer waits. The stage then computes nonsense, but within its buffers, and is the last.
  INLINE void wait(bool = true) {
    if (waited) return;
    waited = true;
    if (!progress.waits) __syncthreads();
    else if (!mk::Grid().wait(progress.coming) && keeps_progress()) progress.broken = true;
    if (keeps_progress()) stamp();
  }

  INLINE void trigger() {}

  static INLINE void stamp() {
    if (!progress.stamps) return;
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    progress.stamps[progress.coming] = nanoseconds;
  }
};

// The host generates ALL_STAGES, with one of these for each function.
#define STAGE(INDEX, FUNCTION, ARGS) \
  case INDEX: FUNCTION<Constants##INDEX>(*(const ARGS*)&command.args, Resident{waited}); break;

// By the second and third warps, as the first is busy with the barrier. The table has a spare entry after the last.
INLINE void fetch_command(u32 index) {
  static_assert(sizeof(Command) / 16 <= 64);
  const u32 piece = thread() - 32;
  if (piece >= sizeof(Command) / 16) return;
  copy_async((uint4*)&progress.commands[index % 2] + piece, (const uint4*)(progress.table + index) + piece, true);
  commit_copies();
}

// The handler. The compiler optimises all the stages anew at each call that encloses them, which takes it a second or
// more, so none stands between them and this.
INLINE void run_commands(mk::Grid& grid, const mk::Slot& slot) {
  const DecodeRequest& request = *(const DecodeRequest*)slot.arguments;
  // Every block writes the same descriptor, so none waits for another's.
  if (thread() < sizeof(DecodeStep) / 4) grid.buffer<u32>(MEMORY_BUFFER)[thread()] = slot.arguments[thread()];
  if (keeps_progress()) {
    progress.table = grid.buffer<Command>(COMMANDS_BUFFER);
    progress.stamps = request.timed && blockIdx.x == 0 ? grid.buffer<u64>(STAMPS_BUFFER) : nullptr;
    progress.coming = progress.first = request.first, progress.end = request.end;
    progress.waits = progress.broken = false;
  }
  __syncthreads();
  fetch_command(request.first);
  await_copies<0>();
  __syncthreads();

  ROLLED for (u32 index; (index = uniform(progress.coming)) < progress.end;) {
    const Command& command = progress.commands[index % 2];
    fetch_command(index + 1);
    bool waited = false;
    switch (uniform(command.function)) { ALL_STAGES }
    Resident{waited}.wait();
    const bool signals = command.signals;
    if (keeps_progress()) {
      progress.coming = progress.broken ? progress.end : progress.coming + 1;
      progress.waits = signals;
    }
    await_copies<0>();
    signals ? grid.arrive() : __syncthreads();
  }
  if (!progress.waits) grid.arrive();
  grid.wait(progress.end);
  if (keeps_progress()) Resident::stamp();
  if (blockIdx.x == 0 && thread() == 0)
    grid.set_result(0, __ldcg(grid.buffer<u32>(MEMORY_BUFFER) + sizeof(DecodeStep) / 4));
}
