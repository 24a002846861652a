// A stand-in for AMX, to be preloaded on a CPU that lacks it. Each tile instruction then raises
// SIGILL, and is decoded and carried out here, as Intel's Software Developer's Manual defines it.
// So the very machine code of a kernel is run, with a state for each thread.

#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
} Shapes;

enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };

static __thread Shapes shapes;
static __thread uint8_t tiles[8][16][64];
static int is_permitted;
long amx_products, amx_configured_threads;

int arch_prctl(int request, unsigned long feature) {
    is_permitted = request == 0x1023 && feature == 18 && !getenv("AMX_REFUSED");
    return is_permitted ? 0 : -1;
}

static void expect(int condition, const char *what) {
    if (!condition) {
        fprintf(stderr, "AMX: expected %s\n", what);
        abort();
    }
}

static float widened(const uint8_t *field) {
    union { uint32_t bits; float value; } x = {(uint32_t)(field[0] | field[1] << 8) << 16};
    return x.value;
}

static void multiply(int c, int a, int b, int is_float, int a_is_signed, int b_is_signed) {
    expect(c != a && c != b && a != b, "three registers");
    expect(shapes.rows[c] == shapes.rows[a] && shapes.bytes[c] == shapes.bytes[b] &&
           shapes.bytes[a] == 4 * shapes.rows[b], "shapes that fit");
    for (int i = 0; i < shapes.rows[c]; i++)
        for (int j = 0; j < shapes.bytes[c]; j += 4) {
            union { uint32_t whole; float real; } sum;
            memcpy(&sum, &tiles[c][i][j], 4);
            for (int k = 0; k < shapes.bytes[a]; k += 1 + is_float) {
                const uint8_t *x = &tiles[a][i][k], *y = &tiles[b][k / 4][j + k % 4];
                if (is_float) sum.real += widened(x) * widened(y);
                else sum.whole += (a_is_signed ? (int8_t)*x : *x) * (b_is_signed ? (int8_t)*y : *y);
            }
            memcpy(&tiles[c][i][j], &sum, 4);
        }
    __atomic_add_fetch(&amx_products, 1, __ATOMIC_RELAXED);
}

static void emulate(int number, siginfo_t *info, void *context) {
    static const int names[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const uint8_t *code = (const uint8_t *)registers[REG_RIP], *next = code + 5;
    expect(code[0] == 0xC4 && (code[1] & 31) == 2, "a VEX instruction of the map 0F38");
    int prefix = code[2] & 3, opcode = code[3], mode = code[4] >> 6;
    int first = code[4] >> 3 & 7, second = code[4] & 7, third = ~code[2] >> 3 & 15;

    int64_t address = 0, stride = 0;
    if (mode != 3) {
        int base = second;
        if (second == 4) {
            int index = (*next >> 3 & 7) | (~code[1] >> 3 & 8);
            stride = index == 4 ? 0 : registers[names[index]] << (*next >> 6);
            base = *next++ & 7;
        }
        expect(mode != 0 || base != 5, "a base register");
        address = registers[names[base | (~code[1] >> 2 & 8)]];
        int32_t far;
        if (mode == 1) address += (int8_t)*next++;
        if (mode == 2) memcpy(&far, next, 4), address += far, next += 4;
    }
    registers[REG_RIP] = (greg_t)next;

    if (opcode == 0x49 && prefix == NO_PREFIX) {  // ldtilecfg, or tilerelease
        static __thread int has_configured;
        memset(tiles, 0, sizeof tiles);
        memset(&shapes, 0, sizeof shapes);
        if (mode != 3) memcpy(&shapes, (void *)(address + stride), sizeof shapes);
        if (!has_configured++) __atomic_add_fetch(&amx_configured_threads, 1, __ATOMIC_RELAXED);
        return;
    }
    expect(is_permitted, "the permission of the operating system");
    expect(shapes.palette == 1 && shapes.rows[first] > 0, "this thread to have set the shapes");
    if (opcode == 0x4B) {
        for (int row = 0; row < shapes.rows[first]; row++) {
            void *memory = (void *)(address + row * stride), *own = tiles[first][row];
            if (prefix == PREFIX_F3) memcpy(memory, own, shapes.bytes[first]);
            else memcpy(own, memory, shapes.bytes[first]);
        }
    } else {
        expect(opcode == 0x5E || (opcode == 0x5C && prefix == PREFIX_F3), "a product");
        int a_is_signed = prefix == PREFIX_F2 || prefix == PREFIX_F3;
        int b_is_signed = prefix == PREFIX_F2 || prefix == PREFIX_66;
        multiply(first, second, third, opcode == 0x5C, a_is_signed, b_is_signed);
    }
}

__attribute__((constructor)) static void install(void) {
    struct sigaction action = {.sa_sigaction = emulate, .sa_flags = SA_SIGINFO};
    sigaction(SIGILL, &action, NULL);
}
