// Finds where the lanes that a branch divides meet again, and which instructions are in loops.

#include <algorithm>

#include "ptx.h"

namespace {

using Graph = std::vector<std::vector<int>>;

// The vertices that `root` reaches and that are not yet `seen`, each after its successors.
std::vector<int> postorder(const Graph& graph, int root, std::vector<bool>& seen) {
  std::vector<int> order;
  std::vector<std::pair<int, size_t>> path;
  if (!seen[root]) path.emplace_back(root, 0);
  seen[root] = true;
  while (!path.empty()) {
    auto [vertex, next] = path.back();
    path.back().second++;
    if (next == graph[vertex].size()) {
      order.push_back(vertex);
      path.pop_back();
    } else if (int other = graph[vertex][next]; !seen[other]) {
      seen[other] = true;
      path.emplace_back(other, 0);
    }
  }
  return order;
}

// The iterative algorithm of Cooper, Harvey and Kennedy, from the exit backwards.
std::vector<int> post_dominators(const Graph& successors, const Graph& predecessors) {
  int end = successors.size() - 1;
  std::vector<bool> seen(end + 1);
  std::vector<int> order = postorder(predecessors, end, seen), rank(end + 1), parent(end + 1, -1);
  for (size_t n = 0; n < order.size(); n++) rank[order[n]] = n;
  parent[end] = end;
  for (bool has_changed = true; has_changed;) {
    has_changed = false;
    for (auto vertex = order.rbegin() + 1; vertex != order.rend(); ++vertex) {
      int common = -1;
      for (int other : successors[*vertex]) {
        if (parent[other] < 0) continue;
        if (common < 0) common = other;
        while (common != other) {
          int& lower = rank[common] < rank[other] ? common : other;
          lower = parent[lower];
        }
      }
      has_changed |= parent[*vertex] != common;
      parent[*vertex] = common;
    }
  }
  return parent;
}

}  // namespace

void analyze_control_flow(std::vector<Instruction>& code) {
  int end = code.size();
  Graph successors(end + 1), predecessors(end + 1);
  for (int at = 0; at < end; at++) {
    bool is_return = code[at].name == "ret" || code[at].name == "exit";
    if (is_return) code[at].target = end;
    if (code[at].target >= 0) successors[at].push_back(code[at].target);
    if (code[at].target < 0 || !code[at].guard.registers.empty()) successors[at].push_back(at + 1);
    for (int next : successors[at]) predecessors[next].push_back(at);
  }
  std::vector<int> parents = post_dominators(successors, predecessors);
  for (int at = 0; at < end; at++) code[at].reconvergence = parents[at] < 0 ? end : parents[at];

  // A loop is a strongly connected component, which Kosaraju's algorithm finds.
  std::vector<bool> seen(end + 1), assigned(end + 1);
  std::vector<int> order = postorder(successors, 0, seen);
  for (int at = 0; at <= end; at++) assigned[at] = !seen[at];
  for (auto root = order.rbegin(); root != order.rend(); ++root) {
    std::vector<int> component = postorder(predecessors, *root, assigned);
    if (component.size() == 1) continue;
    for (int at : component) code[at].is_in_loop = true;
  }
}
