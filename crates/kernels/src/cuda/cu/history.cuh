// Looking back along a sequence by a few rows of CHANNELS floats.
//
// A sequence keeps its last rows in a ring, indexed by position. Its SLOTS have room for a step of a few rows beyond
// those that are read. So such a step can store its rows while other blocks still read the rest, and tentative rows can
// be dropped. Other steps with runs store their rows afterwards, with `store_history`.

template <class C> struct History {
  const HistoryArgs& args;
  const int row, position, sequence;

  INLINE History(const HistoryArgs& args, int row)
      : args(args), row(row), position(__ldcg(&slots(args.step)[row].position)),
        sequence(__ldcg(&slots(args.step)[row].sequence)) {}
  INLINE History(const HistoryArgs& args, int row, int position, int sequence)
      : args(args), row(row), position(position), sequence(sequence) {}

  INLINE float* slot(u32 of) const {
    return at<float>(args.ring + sequence * args.state_bytes) + of % C::SLOTS * C::CHANNELS;
  }
  INLINE const float* own() const { return at<const float>(args.input) + u64(row) * C::CHANNELS; }

  // The row so many before this one, which must not lie before position 0. Without runs, this touches no edge.
  INLINE const float* earlier(int back) const {
    const bool in_step = C::RUNS && back <= row && __ldg(&slots(args.step)[row - back].sequence) == sequence;
    return in_step ? own() - back * C::CHANNELS : slot(position - back);
  }
};

// A thread does one channel. The grid's second dimension runs over runs.
template <class C> INLINE void store_history(const HistoryArgs& args) {
  const Run run = run_at(args.step, blockIdx.y);
  const int channel = blockIdx.x * blockDim.x + thread();
  if (channel >= C::CHANNELS) return;
  for (int row = max(run.begin, run.end - C::SLOTS); row < run.end; row++) {
    const History<C> history(args, row);
    history.slot(history.position)[channel] = history.own()[channel];
  }
}
