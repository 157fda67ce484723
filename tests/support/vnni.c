/* Stands in for VPDPBUSD on a CPU that lacks it, so that the library's own machine code can run.
 *
 * The CPU raises SIGILL at the instruction. The handler decodes it, does to the saved registers
 * what Intel's manual says, and steps over it. Any other instruction still ends the process.
 */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

/* Offsets in the XSAVE area. */
enum { LOW_HALVES = 160, IN_USE = 512, HIGH_HALVES = 576 };

int64_t trapped;
int64_t swaps_signs; /* for a control */

static struct sigaction before;

static uint8_t *half(uint8_t *area, int number, int high) {
    return area + (high ? HIGH_HALVES : LOW_HALVES) + 16 * number;
}

static void stand_in(int number, siginfo_t *info, void *context) {
    mcontext_t *saved = &((ucontext_t *)context)->uc_mcontext;
    const uint8_t *code = info->si_addr;
    /* 256 bits, map 0F38, prefix 66, W0, registers below 16, and no mask. */
    const int evex = code[0] == 0x62 && (code[1] & 0x5f) == 0x52 && code[3] == 0x28;
    const int vex = code[0] == 0xc4 && (code[1] & 0x1f) == 2;
    const uint8_t *opcode = code + 3 + evex;
    if (!(vex || evex) || (code[2] & 0x87) != 5 || opcode[0] != 0x50 || opcode[1] >> 6 != 3) {
        signal(number, SIG_DFL);
        return;
    }
    const int sums = (opcode[1] >> 3 & 7) | (code[1] & 0x80 ? 0 : 8);
    const int first = ~code[2] >> 3 & 15, second = (opcode[1] & 7) | (code[1] & 0x20 ? 0 : 8);
    uint8_t *area = (uint8_t *)saved->fpregs;
    if (!(area[IN_USE] & 4)) memset(area + HIGH_HALVES, 0, 256);
    area[IN_USE] |= 6;
    for (int high = 0; high < 2; high++) {
        const uint8_t *unsigned_bytes = half(area, swaps_signs ? second : first, high);
        const int8_t *signed_bytes = (int8_t *)half(area, swaps_signs ? first : second, high);
        uint32_t lanes[4];
        memcpy(lanes, half(area, sums, high), sizeof lanes);
        for (int i = 0; i < 16; i++) lanes[i / 4] += unsigned_bytes[i] * signed_bytes[i];
        memcpy(half(area, sums, high), lanes, sizeof lanes);
    }
    saved->gregs[REG_RIP] = (greg_t)(opcode + 2);
    trapped++;
}

void start(void) {
    const struct sigaction action = {.sa_sigaction = stand_in, .sa_flags = SA_SIGINFO};
    sigaction(SIGILL, &action, &before);
}

void stop(void) { sigaction(SIGILL, &before, NULL); }
