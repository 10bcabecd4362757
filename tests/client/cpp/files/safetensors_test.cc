// The safetensors parsers on headers that no library would write.

#include <gtest/gtest.h>

#include <cstring>
#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "client/cpp/files/safetensors_reader.h"
#include "common/tensor/safetensors_format.h"
#include "tests/support/cpp/expect_status.h"

namespace ema::safetensors {
namespace {

constexpr absl::StatusCode kInvalid = absl::StatusCode::kInvalidArgument;

std::string Entry(const char* name, const std::string& shape, const char* offsets,
                  const char* dtype = "F32") {
  return absl::StrCat("\"", name, R"(":{"dtype":")", dtype, R"(","shape":)", shape,
                      R"(,"data_offsets":)", offsets, "}");
}

std::string Opening(uint64_t length, const std::string& rest = "{") {
  std::string bytes(sizeof(length), 0);
  std::memcpy(bytes.data(), &length, sizeof(length));
  return bytes + rest;
}

TEST(Safetensors, TensorsComeInTheOrderOfTheirBytes) {
  const Header header =
      ParseHeader(
          absl::StrCat("{", Entry("a", "[]", "[4,8]"), ",", Entry("b", "[2]", "[0,4]", "BF16"),
                       R"(,"\u00fc":{"shape":[0,3],"new":[{"shape":1}],"dtype":"I8",)",
                       R"("data_offsets":[4,4]},"__metadata__":{"k":"v"}}  )"),
          8)
          .value();
  ASSERT_EQ(header.tensors.size(), 3);
  EXPECT_EQ(header.tensors[0].dtype, Dtype::kBFloat16);
  EXPECT_EQ(header.tensors[1].name, "ü");
  EXPECT_EQ(header.tensors[1].shape, (std::vector<int64_t>{0, 3}));
  EXPECT_EQ(header.tensors[2].name, "a");
  EXPECT_EQ(header.metadata.at("k"), "v");
}

TEST(Safetensors, ADamagedHeaderIsRefusedWithTheCause) {
  const std::string a = Entry("a", "[1]", "[0,4]") + ",";
  const std::string whole = Entry("a", "[2]", "[0,8]");
  std::string dimensions = "[1";
  for (int i = 0; i < 1000; ++i) dimensions += ",1";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {a + Entry("a", "[1]", "[4,8]"), R"("a" is listed twice)"},
      {a + Entry("\\u0061", "[1]", "[4,8]"), R"("a" is listed twice)"},
      {a + Entry("b", "[2]", "[0,8]"), R"(tensor "b" overlaps "a")"},
      {a + Entry("b", "[1]", "[6,8]", "F16"), R"(a hole of 2 bytes before tensor "b")"},
      {a + Entry("b", "[2]", "[4,12]"), R"(truncated: 4 bytes are missing, of tensor "b")"},
      {Entry("a", "[1]", "[0,4]"), "4 bytes follow its last tensor"},
      {Entry("a", "[3]", "[0,8]"), "takes 12 bytes, but its data_offsets are [0,8]"},
      {Entry("a", "[2]", "[8,0]"), "takes 8 bytes"},
      {Entry("a", "[4611686018427387906]", "[0,8]"), "overflows"},
      {Entry("a", "[2]", "[0,18446744073709551615]"), "malformed data_offsets"},
      {Entry("a", "[2]", "[0,8,8]"), "two data_offsets"},
      {Entry("a", "[-2]", "[0,8]"), "malformed shape"},
      {Entry("a", "[2.0]", "[0,8]"), "malformed shape"},
      {Entry("a", "[[2]]", "[0,8]"), "malformed shape"},
      {Entry("a", R"({"n":2})", "[0,8]"), "malformed shape"},
      {Entry("a", dimensions + "]", "[0,4]"), "malformed shape"},
      {Entry("a", "[16]", "[0,8]", "F4"), R"("F4", which is not supported)"},
      {Entry("", "[2]", "[0,8]"), "a tensor's name takes"},
      {Entry("\xff", "[2]", "[0,8]"), "JSON is malformed"},
      {R"("b":{},)" + whole, R"("b" needs a dtype)"},
      {R"("a":{"dtype":4})", "malformed dtype"},
      {R"("a":[])", "is no object"},
      {R"("a":{"x":)" + std::string(100'000, '['), "nested too deeply"},
      {whole + "}{", "JSON is malformed"},
      {whole + "}" + '\0', "a zero byte"},
      {whole + R"(,"__metadata__":{"step":1})", "not a map of strings"},
      {whole + R"(,"__metadata__":{"ema.dtype.a":"complex128"})", R"(cannot be the "complex128")"},
  };
  for (const auto& [members, words] : cases) {
    EXPECT_TRUE(Fails(ParseHeader("{" + members + "}", 8), kInvalid, words));
  }
}

TEST(Safetensors, TheLengthIsCheckedAndIsNotTakenForAnotherFormat) {
  EXPECT_EQ(HeaderBytes(Opening(0x0280), 0x0288).value(), 0x0280);  // As a pickle begins.
  EXPECT_TRUE(Fails(HeaderBytes(Opening(0x0280), 0x0287), kInvalid, "truncated"));
  EXPECT_TRUE(IsOk(HeaderBytes(Opening(100'000'000), 1 << 30)));
  EXPECT_TRUE(Fails(HeaderBytes(Opening(100'000'001), 1 << 30), kInvalid, "the limit is"));
  EXPECT_TRUE(Fails(HeaderBytes(Opening(~uint64_t{0}), 100), kInvalid, "not a safetensors file"));
}

TEST(Safetensors, AnIndexNamesOnlyShardsInItsFolder) {
  const auto parse = [](const char* shard) {
    return ParseIndex(absl::StrCat(R"({"metadata":{"n":[1]},"weight_map":{"w":)", shard, "}}"));
  };
  EXPECT_EQ(parse(R"("parts/a..b")").value().at("w"), "parts/a..b");
  for (const char* shard : {R"("../a")", R"("a/../../b")", R"("/a")", R"("")", R"("..\u0000")"}) {
    EXPECT_TRUE(Fails(parse(shard), kInvalid, "not inside the index's folder")) << shard;
  }
  EXPECT_TRUE(Fails(parse("1"), kInvalid, "not a map of strings"));
  EXPECT_TRUE(Fails(parse(R"("a","w":"b")"), kInvalid, "listed twice"));
  EXPECT_TRUE(Fails(ParseIndex("[]"), kInvalid, "no object"));
}

TEST(Safetensors, AFileThatShrinksWhileItIsOpenIsAnError) {
  std::string folder = "/tmp/ema-test-XXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  const std::string path = folder + "/file";
  const std::string header = "{" + Entry("a", "[2]", "[0,8]") + "}";
  std::ofstream(path) << Opening(header.size(), header + "12345678");
  const Reader reader = Reader::Open(path).value();
  std::filesystem::resize_file(path, std::filesystem::file_size(path) - 1);
  EXPECT_TRUE(Fails(reader.Read([](std::string& /*data*/) { return true; }), kInvalid,
                    "truncated while it was being read"));
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace ema::safetensors
