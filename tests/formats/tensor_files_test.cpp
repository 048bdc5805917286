// The files here are spelled out by hand from the formats' specifications. tests/python checks .npy against NumPy.
#include <string>
#include <utility>

#include "formats/scratch.h"

namespace rabbet::test {
namespace {

using namespace std::string_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

using Npy = ScratchTest;
using Safetensors = ScratchTest;

const std::string one_and_two = "\0\0\x80\x3f\0\0\0\x40"s;

std::string npy(const std::string& header, const std::string& data = "") {
  return "\x93NUMPY\1\0"s + static_cast<char>(header.size()) + '\0' + header + data;
}

std::string npy_of(const std::string& type, const std::string& shape, const std::string& data = "") {
  return npy("{'descr': " + type + ", 'fortran_order': False, 'shape': " + shape + ", }\n", data);
}

std::string safetensors(const std::string& header, const std::string& data = "") {
  const std::uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + data;
}

TEST_F(Npy, ReadsBigEndian) {
  const Tensor x = load_npy(write(npy_of("'>f4'", "(2,)", "\x3f\x80\0\0\xc0\x20\0\0"s)));
  EXPECT_THAT(x.to_vector<float>(), ElementsAre(1, -2.5));
}

TEST_F(Npy, ReadsAHeaderOfAnotherWriter) {
  const Tensor x = load_npy(write(npy(R"({"shape":(2L,3L),"fortran_order":True,"descr":"u1"})", "\1\4\2\5\3\6")));
  EXPECT_EQ(x.spec(), (TensorSpec{{2, 3}, DType::u8}));
  EXPECT_TRUE(x.is_contiguous());
  EXPECT_THAT(x.to_vector<int>(), ElementsAre(1, 2, 3, 4, 5, 6));
}

TEST_F(Npy, AnyByteButZeroIsTrue) {
  const Tensor x = load_npy(write(npy_of("'|b1'", "(3,)", "\0\2\xff"s)));
  EXPECT_THAT(cast(x, DType::i32).to_vector<int>(), ElementsAre(0, 1, 1));
}

TEST_F(Npy, RefusesWithTheCause) {
  const std::pair<std::string, std::string> cases[] = {
      {"1,2,3\n", "is not a .npy file"},
      {"PK\3\4....", "is a zip archive"},
      {"\x93NUMPY\4\0\0\0"s, "version 4"},
      {"\x93NUMPY\2\0\xff\xff\xff\xff{"s, "is cut short in its header"},
      {npy("{'descr': '<f4'}"), "it needs 'descr', 'fortran_order' and 'shape'"},
      {npy_of("'<c8'", "()"), "has the type '<c8'"},
      {npy_of("'|O'", "()"), "pickled"},
      {npy_of("[('a', '<f4')]", "()"), "records"},
      {npy_of("'<f4'", "(-1,)"), "negative size"},
      {npy_of("'<f4'", "(1000000000,)", one_and_two), "needs 4000000000 bytes, but it holds 8"},
      {npy_of("'<f4'", "(4294967296, 4294967296)"), "max_tensor_bytes"},
      {npy_of("'<f4'", "(0, 4294967296, 4294967296)"), "max_tensor_bytes"},
      {npy_of("'<f4'", "(1,1,1,1,1,1,1,1,1,1,1,1,1)", one_and_two), "more than 12 axes"},
  };
  for (const auto& [file, message] : cases) {
    write(file);
    EXPECT_THAT(error_of([&] { load_npy(path()); }), HasSubstr(message));
  }
}

TEST_F(Npy, RefusesEveryPrefix) {
  const std::string whole = npy_of("'<f4'", "(2,)", one_and_two);
  for (std::size_t size = 0; size < whole.size(); ++size) EXPECT_THROW(load_npy(write(whole.substr(0, size))), Error);
}

TEST_F(Npy, WritesAViewRowMajor) {
  save_npy(path(), transpose(from_host<std::uint8_t>({1, 2, 3, 4, 5, 6}, {2, 3})));
  EXPECT_THAT(contents(), HasSubstr("{'descr': '|u1', 'fortran_order': False, 'shape': (3,2,)}"));
  EXPECT_EQ(contents().substr(127), "\n\1\4\2\5\3\6");
}

TEST_F(Npy, AFailedWriteLeavesTheOldFileAndNoDraft) {
  write("precious");
  EXPECT_THAT(error_of([&] { save_npy(path(), zeros({2}, DType::bf16)); }), HasSubstr(".npy has no bf16"));
  EXPECT_THAT(error_of([&] { save_npy(path("absent/file"), zeros({2})); }), HasSubstr("cannot write"));
  EXPECT_THAT(error_of([&] { save_npy(path(""), zeros({2})); }), HasSubstr("is a folder"));
  EXPECT_EQ(contents(), "precious");
  EXPECT_EQ(file_count(), 1);
}

TEST_F(Npy, ALinkToNothingYetIsFollowed) {
  std::filesystem::create_symlink("target", path("link"));
  save_npy(path("link"), from_host({7}, {}));
  EXPECT_TRUE(std::filesystem::is_symlink(path("link")));
  EXPECT_EQ(load_npy(path("target")).item<int>(), 7);
}

TEST_F(Npy, ReplacingKeepsLinksAndPermissions) {
  namespace fs = std::filesystem;
  constexpr fs::perms owner_only = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(write("old"), owner_only);
  fs::create_symlink(path(), path("link"));
  save_npy(path("link"), from_host({7}, {}));
  EXPECT_TRUE(fs::is_symlink(path("link")));
  EXPECT_EQ(fs::status(path()).permissions(), owner_only);
  EXPECT_EQ(load_npy(path()).item<int>(), 7);
}

TEST_F(Safetensors, ReadsUnalignedDataAfterAHeaderOfAnyLength) {
  std::string header = R"({"b":{"dtype":"F32","shape":[2],"data_offsets":[3,11]},"__metadata__":{"shape":"x"},)"
                       R"("a":{"data_offsets":[0,3],"shape":[3],"dtype":"U8","later":[{"shape":1}]}})";
  for (int padding = 0; padding < 4; ++padding, header += ' ') {
    const auto tensors = load_safetensors(write(safetensors(header, "\7\10\11" + one_and_two)));
    ASSERT_EQ(tensors.size(), 2);
    EXPECT_THAT(tensors.at("a").to_vector<int>(), ElementsAre(7, 8, 9));
    EXPECT_THAT(tensors.at("b").to_vector<float>(), ElementsAre(1, 2));
    EXPECT_THROW(tensors.at("b").clear(), Error);
  }
}

TEST_F(Safetensors, RefusesWithTheCause) {
  const auto entry = [](const std::string& name, const std::string& type, const std::string& shape,
                        const std::string& offsets) {
    return '"' + name + R"(":{"dtype":")" + type + R"(","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}";
  };
  const std::string first = entry("a", "F32", "[1]", "[0,4]");
  const std::pair<std::string, std::string> cases[] = {
      {entry("a", "F8_E8M0", "[8]", "[0,8]"), "tensor 'a': the type F8_E8M0 is not supported"},
      {entry("a", "F32", "[3]", "[0,8]"), "needs 12 bytes, but its offsets are 0 and 8"},
      {entry("a", "F32", "[3]", "[0,12]"), "cut short"},
      {entry("a", "F32", "[-2]", "[0,8]"), "its shape is malformed"},
      {entry("a", "F32", "[[2]]", "[0,8]"), "its shape is malformed"},
      {entry("a", "F32", "2", "[0,8]"), "its shape is malformed"},
      {entry("a", "F32", "[2]", "[0,8,8]"), "its data_offsets is malformed"},
      {first + "," + entry("b", "F32", "[1]", "[2,6]"), "overlaps"},
      {first + "," + entry("a", "F32", "[1]", "[4,8]"), "listed twice"},
      {R"("a":{})", "it needs a dtype"},
      {R"("a":[1])", "not an object"},
      {R"("a")", "stops being JSON"},
      {R"("__metadata__":)" + std::string(100, '['), "max_nesting"},
  };
  for (const auto& [header, message] : cases) {
    write(safetensors("{" + header + "}", one_and_two));
    EXPECT_THAT(error_of([&] { load_safetensors(path()); }), HasSubstr(message));
  }
}

TEST_F(Safetensors, WritesTheWidestTypeFirstAfterAnAlignedHeader) {
  save_safetensors(path(), {{"a\"", from_host<std::uint8_t>({7}, {})}, {"b", flip(from_host({2.0F, 1.0F}, {2}), 0)}});
  EXPECT_EQ(contents(), safetensors(R"({"b":{"dtype":"F32","shape":[2],"data_offsets":[0,8]},)"
                                    R"("a\"":{"dtype":"U8","shape":[],"data_offsets":[8,9]}}     )",
                                    one_and_two + "\7"));
}

TEST_F(Safetensors, EveryTypeSurvivesSavingOverTheFileThatItMaps) {
  std::map<std::string, Tensor> saved{{"empty", zeros({0, 3})}};
  for (int code = 0; code <= static_cast<int>(DType::f64); ++code) {
    const auto dtype = static_cast<DType>(code);
    saved[to_string(dtype)] = cast(from_host({1, 0, 100}, {3, 1}), dtype);
  }
  save_safetensors(path(), saved);
  const auto mapped = load_safetensors(path());
  save_safetensors(path(), mapped);
  for (const auto& loaded : {mapped, load_safetensors(path())}) {
    for (const auto& [name, tensor] : saved) {
      EXPECT_EQ(loaded.at(name).spec(), tensor.spec());
      EXPECT_EQ(loaded.at(name).to_vector<double>(), tensor.to_vector<double>());
    }
  }
}

}  // namespace
}  // namespace rabbet::test
