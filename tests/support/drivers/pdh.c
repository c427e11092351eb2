/* A stand-in for Windows' performance counters. Process 42 is on two adapters, and 421 computes beside it. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <wchar.h>

typedef struct { const wchar_t *name; uint32_t status; double value; } Item;
_Static_assert(sizeof(Item) == 24 && offsetof(Item, value) == 16, "layout");
typedef struct { const wchar_t *path; uint32_t count; Item items[8]; } Counter;

#define MIB 1048576.0
#define CARD L"_luid_0x00000000_0x0000C3F1_phys_0"
#define IGPU L"_luid_0x00000000_0x0000D222_phys_0"
#define MEMORY(name, ours) {L"\\GPU Process Memory(*)\\" name, 3, \
    {{L"pid_42" IGPU, 0, 3 * MIB}, {L"pid_42" CARD, 1, ours * MIB}, {L"pid_421" CARD, 0, 999 * MIB}}}
static Counter counters[] = {
    MEMORY(L"Non Local Usage", 700), MEMORY(L"Local Usage", 20000), MEMORY(L"Dedicated Usage", 20600),
    {L"\\GPU Engine(*)\\Utilization Percentage", 8, {
        {L"pid_9" CARD L"_eng_5_engtype_Video Codec 0", 0, 55},
        {L"pid_42" CARD L"_eng_0_engtype_Compute", 0, 60}, {L"pid_421" CARD L"_eng_0_engtype_3D", 0, 35},
        {L"pid_421" CARD L"_eng_3_engtype_Copy", 0, 5}, {L"pid_7" IGPU L"_eng_0_engtype_3D", 0, 90},
        {L"pid_4" CARD L"_eng_0_engtype_3D", 0, 80}, {L"pid_8" CARD L"_eng_0_engtype_3D", 0xC0000BC6, 99},
        {L"_Total", 0, 100}}},
};
static int query;

int32_t PdhOpenQueryW(const wchar_t *source, uintptr_t user, void **out) { *out = &query; return 0; }
int32_t PdhCloseQuery(void *handle) { return handle != &query; }
int32_t PdhCollectQueryData(void *handle) { return handle != &query; }
int32_t PdhAddEnglishCounterW(void *handle, const wchar_t *path, uintptr_t user, Counter **out) {
    for (int i = 0; i < 4; i++)
        if (handle == &query && !wcscmp(path, counters[i].path)) return *out = &counters[i], 0;
    return 0xC0000BB9; /* no such counter */
}
int32_t PdhGetFormattedCounterArrayW(Counter *counter, uint32_t format, uint32_t *size, uint32_t *count, Item *items) {
    uint32_t needed = counter->count * sizeof(Item);
    if (!(format & 0x200)) return 0xC0000BBD;
    if (*size < needed) return *size = needed, 0x800007D2;
    memcpy(items, counter->items, needed);
    return *count = counter->count, 0;
}
