// A key of WIDTH elements for each whole GROUP of positions. It lies in the page of the group's last position.

template <class T, int WIDTH, int GROUP, class Args>
INLINE T* group_key(const Args& args, Address cache, int sequence, u32 group) {
  const u32 last = group * GROUP + GROUP - 1;
  const u64 page = __ldcg(at<const u32>(args.pages) + sequence * args.pages_per_sequence + last / PAGE_TOKENS);
  return at<T>(cache) + (page * ceil_div(PAGE_TOKENS, GROUP) + last % PAGE_TOKENS / GROUP) * WIDTH;
}
