// Checks a pickle or a JSON text before Python reads it. Python's own readers can be made to run code, exhaust
// memory or overflow the stack. Each function returns the cause for refusing the data, or nothing.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

namespace gpuviz {

constexpr int kDeepestNesting = 200;
inline const std::string kTooDeep = "it is nested deeper than " + std::to_string(kDeepestNesting);

inline std::string vet_json(const uint8_t* at, size_t size) {
  int depth = 0;
  for (const uint8_t* end = at + size; at < end; ++at) {
    if (*at == '"')
      for (++at; at < end && *at != '"'; ++at) at += *at == '\\' && at + 1 < end;
    if (at == end) break;
    depth += (*at == '[' || *at == '{') - (*at == ']' || *at == '}');
    if (depth > kDeepestNesting) return kTooDeep;
  }
  return "";
}

// Simulates the unpickler's stack. For each object it keeps only its nesting depth and the cost of hashing it.
class PickleVetter {
 public:
  PickleVetter(const uint8_t* data, size_t size) : at_(data), end_(data + size) {}

  std::string run() try {
    for (uint8_t code; (code = number(1)) != '.';) step(code);
    return "";
  } catch (const std::string& cause) {
    return cause;
  }

 private:
  struct Shape {
    uint16_t depth = 0, weight = 1;
  };
  static constexpr int kHeaviestTuple = 60'000;
  const uint8_t *at_, *end_;
  std::vector<Shape> shapes_{1};  // The first entry stands for every scalar.
  std::vector<uint32_t> stack_, memo_;
  std::vector<size_t> marks_;
  size_t remembered_ = 0;

  static void require(bool sound) {
    if (!sound) throw std::string("the pickle is corrupt");
  }

  const uint8_t* take(uint64_t count) {
    if (count > uint64_t(end_ - at_)) throw std::string("the pickle is cut off");
    return (at_ += count) - count;
  }

  uint64_t number(int bytes) {
    uint64_t value = 0;
    memcpy(&value, take(bytes), bytes);
    return value;
  }

  // Protocols 0 and 1 write some arguments as a line of text.
  std::string line() {
    const uint8_t* begin = take(std::find(at_, end_, '\n') - at_ + 1);
    return {begin, std::min(at_ - 1, begin + 20)};
  }

  uint64_t decimal() { return strtoull(line().c_str(), nullptr, 10); }

  void scalar(uint64_t bytes) { take(bytes), stack_.push_back(0); }
  void container() { stack_.push_back(shapes_.size()), shapes_.push_back({1, 1}); }

  size_t last(size_t count) { return require(stack_.size() >= count), stack_.size() - count; }
  size_t mark() {
    require(!marks_.empty() && marks_.back() <= stack_.size());
    size_t from = marks_.back();
    marks_.pop_back();
    return from;
  }

  // Pops down to `from`, and returns the shape of a container of what was there.
  Shape gather(size_t from) {
    int depth = 0;
    int64_t weight = 1;
    for (size_t i = from; i < stack_.size(); ++i)
      depth = std::max<int>(depth, shapes_[stack_[i]].depth), weight += shapes_[stack_[i]].weight;
    if (depth >= kDeepestNesting) throw kTooDeep;
    stack_.resize(from);
    return {uint16_t(depth + 1), uint16_t(std::min<int64_t>(weight, kHeaviestTuple))};
  }

  void add_to_container(size_t from) {
    Shape added = gather(from);
    require(from > 0 && stack_.back());
    shapes_[stack_.back()].depth = std::max(shapes_[stack_.back()].depth, added.depth);
  }

  void tuple(size_t from) {
    Shape shape = gather(from);
    if (shape.weight == kHeaviestTuple) throw std::string("the pickle holds a tuple that is too large");
    stack_.push_back(shapes_.size()), shapes_.push_back(shape);
  }

  void put(uint64_t index) {
    require(!stack_.empty() && index <= ++remembered_);  // Python would allocate room for every smaller index.
    if (index >= memo_.size()) memo_.resize(index + 1);
    memo_[index] = stack_.back();
  }

  void get(uint64_t index) { require(index < memo_.size()), stack_.push_back(memo_[index]); }

  void step(uint8_t code) {
    switch (code) {
      case 0x80:
        take(1);
        return;  // PROTO
      case 0x95: {
        uint64_t length = number(8);
        at_ = take(length);
        return;
      }  // FRAME
      case '(':
        return marks_.push_back(stack_.size());
      case '0':
        return stack_.resize(last(1));
      case '1':
        return stack_.resize(mark());
      case 'N':
      case 0x88:
      case 0x89:
      case ')':
        return scalar(0);
      case 'I':
      case 'L':
      case 'F':
      case 'S':
      case 'V':
        return line(), scalar(0);
      case 'l':
      case 'd': {
        Shape shape = gather(mark());
        return container(), void(shapes_.back().depth = shape.depth);
      }
      case 'p':
        return put(decimal());
      case 'g':
        return get(decimal());
      case 'K':
        return scalar(1);
      case 'M':
        return scalar(2);
      case 'J':
        return scalar(4);
      case 'G':
        return scalar(8);
      case 0x8a:
      case 0x8c:
      case 'C':
      case 'U':
        return scalar(number(1));
      case 0x8b:
      case 'X':
      case 'B':
      case 'T':
        return scalar(number(4));
      case 0x8d:
      case 0x8e:
      case 0x96:
        return scalar(number(8));
      case ']':
      case '}':
      case 0x8f:
        return container();
      case 'a':
        return add_to_container(last(1));
      case 's':
        return add_to_container(last(2));
      case 'e':
      case 'u':
      case 0x90:
        return add_to_container(mark());
      case 't':
      case 0x91:
        return tuple(mark());
      case 0x85:
      case 0x86:
      case 0x87:
        return tuple(last(code - 0x84));
      case 'q':
        return put(number(1));
      case 'r':
        return put(number(4));
      case 0x94:
        return put(remembered_);
      case 'h':
        return get(number(1));
      case 'j':
        return get(number(4));
      case 'c':
      case 'i':
      case 0x93:
      case 0x82:
      case 0x83:
      case 0x84:
      case 'P':
      case 'Q':
        throw std::string("the pickle asks for a global (a class or a function), which is never loaded");
      default:
        require(false);
    }
  }
};

}  // namespace gpuviz
